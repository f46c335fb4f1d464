"""Turns experiment trackers off by their own switches, unless the user has set one."""

from collections.abc import Mapping

# The variable to set and its value, and then the tracker's other switches.
_SWITCHES = (
    ("WANDB_MODE", "disabled", "WANDB_DISABLED"),
    ("COMET_START_ONLINE", "0"),
    ("NEPTUNE_MODE", "offline"),
    ("CLEARML_OFFLINE_MODE", "1"),
    ("SWANLAB_MODE", "disabled"),
)
_MLFLOW = "MLFLOW_TRACKING_URI"
_LOCAL = ("file:", "sqlite:", "/", ".")


def switches(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables to add to these."""
    found = {
        name: value
        for name, value, *others in _SWITCHES
        if not any(variables.get(each) for each in (name, *others))
    }
    # MLflow has no switch. Without a server's address it writes files, which the layer takes.
    address = variables.get(_MLFLOW, "")
    if ("://" in address or address == "databricks") and not address.startswith(_LOCAL):
        found[_MLFLOW] = ""
    return found
