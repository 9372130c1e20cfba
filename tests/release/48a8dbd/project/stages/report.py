"""Write the report page. See bitfold.report.stage."""

from bitfold.pipeline import main

if __name__ == "__main__":
    main("report")
