"""NVIDIA GPUs, read through NVML. Nothing here touches CUDA, so no context is ever made."""
