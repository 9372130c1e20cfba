"""One module a stage, each with `run(job, workspace)`, which fills `workspace.output`.

A stage imports torch only once it knows that it has work to do.
"""
