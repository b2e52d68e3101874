"""A copy of the trained weights at their best step. It is held on the host, and written only with a checkpoint."""

from pathlib import Path

from torch import Tensor

from tuneline.engine.training.optimization import Optimization

_FOLDER = "best"


class BestWeights:
    def __init__(self, optimization: Optimization) -> None:
        self.optimization = optimization
        self.copies: list[Tensor] = []

    def take(self) -> None:
        self.copies.clear()
        self.copies += [shard.to("cpu", copy=True) for shard in self.optimization.trained_shards()]

    def swap(self) -> None:
        """Exchange the model's weights with the copies."""
        for at, shard in enumerate(self.optimization.trained_shards()):
            best, self.copies[at] = self.copies[at], shard.to("cpu", copy=True)
            shard.copy_(best)

    def save(self, checkpoint: Path) -> None:
        """Through the model, so that shards are saved in a form that any number of processes can read."""
        if self.copies:
            (checkpoint / _FOLDER).mkdir(exist_ok=True)
            self.swap()
            try:
                self.optimization.save_weights(checkpoint / _FOLDER)
            finally:
                self.swap()

    def load(self, checkpoint: Path) -> None:
        """Also through the model, whose own weights must be loaded after this."""
        if (checkpoint / _FOLDER).exists():
            self.optimization.load_weights(checkpoint / _FOLDER)
            self.take()
