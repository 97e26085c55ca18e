"""Models of Transformers, Diffusers and PEFT: what their libraries would save beside the weights."""
