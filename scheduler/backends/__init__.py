"""What executes a plan: llama.cpp, or the cost model on a real or a virtual clock."""
