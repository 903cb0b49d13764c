import torch

# A graph of one library call needs no C++ compiler, which keeps this quick.
torch.compile(torch.mm)(torch.ones(8, 8), torch.ones(8, 8))
