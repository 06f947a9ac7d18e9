"""From a source and options to a model that runs. `stages.py` lists the steps."""
