"""All that GPUs of any vendor share: the device, its kernels and their schedules, over a Runtime and a Target."""
