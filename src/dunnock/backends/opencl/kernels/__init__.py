"""Each function adds the step of one primitive. Its inner function writes the kernel for one choice of the tuner."""
