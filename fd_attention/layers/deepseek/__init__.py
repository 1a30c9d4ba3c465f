"""The attention layer of DeepSeek-V3, V3.2 and GLM-5, on the tensors of either framework."""
