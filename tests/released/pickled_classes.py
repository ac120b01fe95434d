"""Defines a hand-written model that a pickle among the fixtures names, so it never changes."""

from torch import nn
from torch.nn import functional


class Attention(nn.Module):
    """Takes the size of its heads from the width of its input, as many tutorials do."""

    def __init__(self, width, n_heads):
        super().__init__()
        self.n_head = n_heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x):
        batch, seq, width = x.shape
        q, k, v = (
            part.view(batch, seq, self.n_head, width // self.n_head).transpose(1, 2)
            for part in self.qkv(x).chunk(3, dim=2)
        )
        z = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(z.transpose(1, 2).reshape(batch, seq, width))


class Block(nn.Module):
    def __init__(self, width, n_heads):
        super().__init__()
        self.attn = Attention(width, n_heads)

    def forward(self, x):
        return x + self.attn(x)


class LanguageModel(nn.Module):
    def __init__(self, vocab_size=23, width=12, n_heads=3):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(Block(width, n_heads) for _ in range(2))
        self.readout = nn.Linear(width, vocab_size)

    def forward(self, ids):
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x)
        return self.readout(x)
