"""A small causal pre-norm transformer that answers at its last position."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Block(nn.Module):
    """One layer. `shared_prefixes` calls its stages too."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width)
        self.mlp_out = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Let one position look at itself and those before it.

        Shapes: query and result (batch, width), keys and values (positions, batch, width).
        On a few tokens, broadcasting beats the fused kernel, and it has a second derivative.
        """
        if len(keys) == 1:
            return values[0]
        query, keys, values = (x.unflatten(-1, (self.heads, -1)) for x in (query, keys, values))
        scores = (query * keys).sum(dim=-1, keepdim=True) * query.shape[-1] ** -0.5
        return (scores.softmax(dim=0) * values).sum(dim=0).flatten(-2)

    def update(self, x: Tensor, attended: Tensor) -> Tensor:
        """Add both residual branches. From here on, no position looks at another."""
        x = x + self.dropout(self.attention_out(attended))
        return x + self.dropout(self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x)))))

    def forward(self, x: Tensor, first: int = 0) -> Tensor:
        """Map x of shape (positions, batch, width) to the new states from position `first` on."""
        normed = self.attention_norm(x)
        queries, keys, values = self.query(normed[first:]), self.key(normed), self.value(normed)
        attended = [
            self.attend(query, keys[: position + 1], values[: position + 1])
            for position, query in enumerate(queries, start=first)
        ]
        return self.update(x[first:], torch.stack(attended))


class Transformer(nn.Module):
    """Tokens of shape (batch, length) in, logits of shape (batch, num_classes) out.

    With `embedding_rank`, the embedding table is a product A·B, as GrokTransfer needs it.
    """

    as_built = True
    """False once a user's factory has had it: the fast path would pass over what they changed."""

    def __init__(
        self,
        vocab_size: int,
        num_classes: int,
        length: int,
        width: int = 128,
        layers: int = 2,
        heads: int = 4,
        dropout: float = 0.0,
        embedding_rank: int | None = None,
    ) -> None:
        super().__init__()
        self.dropout_rate = dropout
        self.embed: nn.Module = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.final_norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, num_classes)
        # Built last, so that every other weight starts as it does without the factors.
        if embedding_rank is not None:
            self.embed = nn.Sequential(
                nn.Embedding(vocab_size, embedding_rank),
                nn.Linear(embedding_rank, width, bias=False),
            )

    def embed_mix(self, tokens: Tensor, partners: Tensor | None, alpha: float) -> Tensor:
        """Return e(x) + α(e(gx) − e(x)), or e(x) where there are no partners."""
        embedded = self.embed(tokens)
        return embedded if partners is None else embedded.lerp(self.embed(partners), alpha)

    def from_embeddings(self, embedded: Tensor) -> Tensor:
        """Run on token embeddings of shape (batch, length, width), mixed or not."""
        x = (embedded + self.positions.weight).transpose(0, 1).contiguous()
        *earlier, last = self.blocks
        for block in earlier:
            x = block(x)
        # Nothing reads the last layer's other positions.
        answer = last(x, first=len(x) - 1)[0]
        return self.head(self.final_norm(answer))

    def forward(self, tokens: Tensor, partners: Tensor | None = None, alpha: float = 0.0) -> Tensor:
        return self.from_embeddings(self.embed_mix(tokens, partners, alpha))

    def dropout_shapes(self, batch: int) -> list[tuple[int, int, int]]:
        """List the shapes of the tensors that a pass applies dropout to, in order."""
        length, width = self.positions.weight.shape
        positions = [length] * (len(self.blocks) - 1) + [1]
        return [(count, batch, width) for count in positions for _ in ("attention", "mlp")]

    @torch.no_grad()
    def scale_embeddings(self, factor: float) -> None:
        """Scale the tokens' and positions' vectors, which start with a deviation of 1."""
        *_, table = self.embed.parameters()  # of A·B, GrokTransfer overwrites A
        table.mul_(factor)
        self.positions.weight.mul_(factor)

    @torch.no_grad()
    def rescale(self, values: float = 1.0, logits: float = 1.0) -> None:
        """Scale the attention values, and undo that right after; scale the logits, and keep it.

        The first changes no output, and the second no prediction.
        """
        for name, weight in self.named_parameters():
            if ".value." in name:
                weight.mul_(values)
            elif name.endswith("attention_out.weight"):
                weight.div_(values)
            elif name.startswith("head."):
                weight.mul_(logits)
