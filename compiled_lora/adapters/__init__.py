"""An adapter's life, from its source to rank tiles on the device. Start at `manager`."""
