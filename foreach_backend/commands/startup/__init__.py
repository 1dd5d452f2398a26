"""The folder that `run` puts on PYTHONPATH. It must hold no other module, since that would hide the user's."""
