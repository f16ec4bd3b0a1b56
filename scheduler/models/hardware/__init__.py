"""Reports what llama.cpp cannot about the machine: unused GPUs, GPU load, and host memory limits.

`pci_gpus` lists the GPUs that are installed, `gpu_status` adds what NVIDIA's driver knows, and
`host_memory_limits` divides the host's memory between the models and the prefix cache.
"""
