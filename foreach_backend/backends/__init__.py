"""From a body to a loaded kernel, for each type of device."""
