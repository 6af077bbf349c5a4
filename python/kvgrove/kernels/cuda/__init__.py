"""The CUDA back end: sources compiled by NVRTC, and launched through cuda-python."""
