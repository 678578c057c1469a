"""What all GPUs share: generated and handwritten kernels, and their schedules."""
