"""From a PEFT folder to rank tiles on the device."""
