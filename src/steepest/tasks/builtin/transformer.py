"""The transformer block of the built-in tasks, and a GPT made of it."""

from torch import Tensor, nn


class Block(nn.Module):
    """Self-attention and then an MLP, each on a normalised copy of the residual stream."""

    def __init__(self, width: int, heads: int, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, stream: Tensor) -> Tensor:
        packed = self.query_key_value(self.norm(stream)).unflatten(-1, (3, self.heads, -1))
        query, key, value = packed.permute(2, 0, 3, 1, 4).unbind()
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        stream = stream + self.merge(attended.transpose(1, 2).flatten(2))
        return stream + self.mlp(stream)


class CharacterTransformer(nn.Module):
    """Character numbers (batch × position) to logits for the character after each."""

    def __init__(self, alphabet: int, width: int = 64, heads: int = 4, depth: int = 2, context: int = 64) -> None:
        super().__init__()
        self.characters = nn.Embedding(alphabet, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, causal=True) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, alphabet))
        for embedding in self.characters, self.positions:
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.blocks(self.characters(text) + self.positions.weight[: text.shape[1]]))
