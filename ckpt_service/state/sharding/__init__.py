"""Which part of a tensor a rank holds, under DTensor, FSDP1 and FSDP2."""
