"""Write each format, load it back and compare. See bitfold.run.stages.export."""

from bitfold.pipeline import main

if __name__ == "__main__":
    main("export")
