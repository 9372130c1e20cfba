"""Write the report page. See bitfold.run.stages.report."""

from bitfold.pipeline import main

if __name__ == "__main__":
    main("report")
