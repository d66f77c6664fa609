"""Runs an encoder over items: in batches, in the fastest safe precision, and without computing anything twice."""

import math
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from taskgraph.acceleration.torch_internals import has_bfloat16
from taskgraph.encoders.base_encoder import Encoder, FrozenEncoder, TunableEncoder
from taskgraph.encoders.embedding import FILE_CHUNK_SIZE, TEXT_CHUNK_SIZE
from taskgraph.encoders.encoder_reference import EncoderReference
from taskgraph.runtime.resources import get_available_memory
from taskgraph.runtime.threads import adapt_threads

MAX_CACHE_BYTES = 1 << 30  # of pieces and of the frozen blocks' results; what does not fit is computed again
MAX_CACHED_WEIGHT_SETS = 12  # sets of trained weights for which `evaluate` keeps the vectors
MAX_BATCH_LENGTH = 2048  # tokens or frames, summed over the pieces of one batch, outside training
MAX_BATCH_IMAGES = 32
MAX_BATCH_WINDOWS = 128
MAX_STEP_PIECES = 2  # pieces of each item that a training step reads; they are drawn at random

Weights = Mapping[str, Tensor]  # of the blocks that train, by saved name
PieceKey = tuple[Any, int]  # an item, and the index of one of its pieces

# A tensor with the device and dtype of training, inside `use_training_device`.
_training_template: ContextVar[Tensor | None] = ContextVar("training_template", default=None)
_runners: dict[EncoderReference, EncoderRunner] = {}
_LOCK = threading.RLock()  # a module whose weights are swapped serves one thread at a time


def get_runner(reference: EncoderReference, encoder: TunableEncoder | None = None) -> EncoderRunner:
    """Return the runner of `reference`, which all the folds, members and variants of a process share.

    The first call loads the encoder, unless `encoder` gives it.
    """
    with _LOCK:
        if reference not in _runners:
            _runners[reference] = EncoderRunner(encoder or reference.load())
        return _runners[reference]


def clear_item_caches() -> None:
    """Clear the cache of every shared runner."""
    for runner in list(_runners.values()):
        runner.clear_cache()


@contextmanager
def release_encoders_on_exit() -> Iterator[None]:
    """Drop the shared runners, and so their models, when the context ends."""
    try:
        yield
    finally:
        _runners.clear()


@contextmanager
def use_training_device(template: Tensor) -> Iterator[None]:
    """Run encoders on the device of `template`, in mixed precision unless it is float64. Outside, they use float32."""
    token = _training_template.set(template)
    try:
        yield
    finally:
        _training_template.reset(token)


def get_training_device() -> torch.device:
    """Return the device of `use_training_device`, or the CPU outside it."""
    template = _training_template.get()
    return torch.device("cpu") if template is None else template.device


class StepCost(NamedTuple):
    """What a training step takes for one piece, in float32."""

    output_width: int
    activation_bytes: int  # saved for the backward pass
    multiplication_count: float  # approximate, of the backward pass


class _TunedForward(nn.Module):
    """Exposes `forward_tuned` as `forward`, the only method for which `functional_call` swaps weights."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder: Any = encoder

    def forward(self, states: Tensor, mask: Tensor, frozen_count: int) -> Tensor:
        return self.encoder.forward_tuned(states, mask, frozen_count)


class EncoderRunner:
    """Applies an `encoder`, whose own weights never change: trained ones are passed to each call.

    A `FrozenEncoder` supports only `embed` and `compute_fingerprint`.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._tuned_forward = _TunedForward(encoder)
        self._device = torch.device("cpu")
        self._default_attention: dict[Any, str] = {}  # by module: its attention implementation when it was loaded
        self._weight_names: list[dict[str, str]] = []  # see `_map_weight_names`
        if isinstance(encoder, TunableEncoder):
            modules: Iterable[Any] = encoder.modules()
            for module in modules:
                if hasattr(module, "set_attn_implementation"):
                    self._default_attention[module] = module.config._attn_implementation
            self._choose_attention()
            self._weight_names = self._map_weight_names()
        self.clear_cache()

    @property
    def encoder(self) -> TunableEncoder:
        """The encoder, which must be tunable."""
        assert isinstance(self._encoder, TunableEncoder)
        return self._encoder

    def clear_cache(self) -> None:
        """Drop everything that was computed from items."""
        self._pieces: dict[Any, list[Tensor]] = {}
        self._piece_lengths: dict[Any, list[int]] = {}
        self._frozen_states: dict[Hashable, dict[PieceKey, Tensor]] = defaultdict(dict)
        self._vectors: dict[Hashable, dict[Any, Tensor]] = {}
        self._free_cache_bytes = min(MAX_CACHE_BYTES, get_available_memory() // 4)

    def compute_fingerprint(self) -> str:
        """Return a hash of all the encoder's weights."""
        digest = xxhash.xxh3_128()
        for name, tensor in self._encoder.state_dict().items():
            if "masked_spec_embed" not in name:  # for training only, and uninitialized where a file lacks it
                digest.update(tensor.cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()

    def iter_pretrained_weights(self, frozen_count: int) -> Iterator[tuple[int, str, Tensor]]:
        """Yield the block index, saved name and value of each parameter and buffer above the frozen blocks."""
        tensors = self._get_tensors()
        for block_index in range(frozen_count, len(self._weight_names)):
            for saved_name, module_name in self._weight_names[block_index].items():
                yield block_index, saved_name, tensors[module_name]

    def get_piece_lengths(self, items: Sequence[Any]) -> list[list[int]]:
        """Return the lengths of the pieces of each of `items`. None has no pieces."""
        with _LOCK:
            new_items = [item for item in dict.fromkeys(items) if item is not None and item not in self._piece_lengths]
            chunk_size = TEXT_CHUNK_SIZE if self.encoder.input_name == "tokens" else FILE_CHUNK_SIZE
            for start in range(0, len(new_items), chunk_size):
                self.preprocess(new_items[start : start + chunk_size])
            return [[] if item is None else self._piece_lengths[item] for item in items]

    def preprocess(self, items: Iterable[Any]) -> dict[Any, list[Tensor]]:
        """Return the pieces of each distinct one of `items`, from the cache where possible."""
        pieces_by_item = {item: self._pieces.get(item, []) for item in items}
        if new_items := [item for item, pieces in pieces_by_item.items() if not pieces]:
            for item, pieces in zip(new_items, self.encoder.preprocess(new_items), strict=True):
                pieces_by_item[item] = pieces
                self._piece_lengths[item] = [len(piece) for piece in pieces]
                if self._reserve_cache_bytes(sum(piece.nbytes for piece in pieces)):
                    self._pieces[item] = pieces
        return pieces_by_item

    @torch.no_grad()
    def embed(self, items: Sequence[Any], device: torch.device) -> np.ndarray:
        """Return (item, feature) with the pretrained weights. `items` are not needed again, so nothing is cached."""
        with self.use_device(device):
            if isinstance(self._encoder, FrozenEncoder):
                return self._encoder.embed_items(items)
            keys = self._list_piece_keys(items)
            piece_vectors: dict[PieceKey, Tensor] = {}
            for batch in self._iter_batches(keys):
                piece_vectors |= zip(batch, self.encoder.embed(*self._load_batch(batch)), strict=True)
            vectors = self._average_pieces(items, keys, torch.stack([piece_vectors[key] for key in keys]))
            self.clear_cache()
            return vectors.cpu().numpy()

    @torch.no_grad()
    def evaluate(self, items: Sequence[Any], frozen_count: int, weights: Weights, device: torch.device) -> Tensor:
        """Return (item, feature) with the trained `weights`.

        Results are cached, since the gate, early stopping and the next stage all evaluate the same weights and rows.
        """
        with self.use_device(device):
            cache_key = frozen_count, self._uses_mixed_precision, device, _compute_checksums(weights.values())
            vectors = self._vectors.pop(cache_key, {})
            self._vectors[cache_key] = vectors  # now the most recently used
            if len(self._vectors) > MAX_CACHED_WEIGHT_SETS:
                del self._vectors[next(iter(self._vectors))]
            if new_items := [item for item in items if item not in vectors]:
                vectors |= zip(new_items, self._compute_vectors(new_items, frozen_count, weights), strict=True)
            return torch.stack([vectors[item] for item in items])

    def train_step(
        self, items: Sequence[Any], frozen_count: int, weights: Weights, device: torch.device, seed: int
    ) -> Tensor:
        """Return (item, feature) for the distinct `items`, with a gradient for `weights`.

        Batch norm statistics among `weights` are updated in place.
        """
        rng = np.random.default_rng(seed)
        rng_devices = [device] if device.type == "cuda" else []
        with self.use_device(device), self.autocast(), torch.random.fork_rng(rng_devices):
            torch.manual_seed(seed)
            keys = self._sample_piece_keys(items, rng)
            if self.encoder.has_augmentation:
                pieces, mask = self._load_batch(keys)
                with torch.no_grad():
                    pieces = self.encoder.augment(pieces, mask, rng)
                    states, mask = self.encoder.forward_frozen(pieces, mask, frozen_count)
            else:
                states, mask = self.forward_frozen(keys, frozen_count)
            tuned_blocks = nn.ModuleList(self.encoder.blocks[frozen_count:]).train(self.encoder.uses_training_mode)
            try:
                return self._average_pieces(items, keys, self.forward_tuned(states, mask, frozen_count, weights))
            finally:
                tuned_blocks.eval()

    def cache_frozen_states(self, items: Sequence[Any], frozen_count: int, device: torch.device) -> None:
        """Compute the frozen blocks for `items` in advance.

        The batches are larger than a step's, and always the same: a resumed run must get the same rounding.
        """
        if not frozen_count or self.encoder.has_augmentation:
            return
        with self.use_device(device), self.autocast():
            cached_states = self._frozen_states[frozen_count, self._uses_mixed_precision]
            for batch in self._iter_batches([key for key in self._list_piece_keys(items) if key not in cached_states]):
                if self._free_cache_bytes > 0:
                    self.forward_frozen(batch, frozen_count)

    @torch.no_grad()
    def forward_frozen(self, keys: Sequence[PieceKey], frozen_count: int) -> tuple[Tensor, Tensor]:
        """Return the encoder's `forward_frozen` for the pieces `keys`, from the cache if it has them all."""
        cached_states = self._frozen_states[frozen_count, self._uses_mixed_precision]
        if all(key in cached_states for key in keys):
            states, mask = self._pad_pieces([cached_states[key] for key in keys])
            return (states.float() if states.is_floating_point() else states), mask
        states, mask = self.encoder.forward_frozen(*self._load_batch(keys), frozen_count)
        if not frozen_count or self.encoder.has_augmentation:
            return states, mask
        stored = states.bfloat16() if self._uses_mixed_precision and states.is_floating_point() else states
        for key, piece_states, length in zip(keys, stored.cpu(), mask.sum(1).tolist(), strict=True):
            if key not in cached_states and self._reserve_cache_bytes(piece_states[:length].nbytes):
                cached_states[key] = piece_states[:length].clone()
        return stored.to(states.dtype), mask

    def forward_tuned(self, states: Tensor, mask: Tensor, frozen_count: int, weights: Weights) -> Tensor:
        """Return the encoder's `forward_tuned` with `weights` swapped in, or with its own if `weights` is empty."""
        swapped: dict[str, Tensor] = {}
        if weights:
            for names in self._weight_names[frozen_count:]:
                swapped |= {module_name: weights[saved_name] for saved_name, module_name in names.items()}
        arguments = states, mask, frozen_count
        return torch.func.functional_call(self._tuned_forward, swapped, arguments, tie_weights=True).float()

    def measure_step_cost(self, item: Any, frozen_count: int) -> StepCost:
        """Measure a training step on the first piece of `item`."""
        weights = {
            name: tensor.detach().requires_grad_(isinstance(tensor, nn.Parameter))
            for _, name, tensor in self.iter_pretrained_weights(frozen_count)
        }
        bytes_by_address: dict[int, int] = {}

        def record_storage(tensor: Tensor) -> Tensor:
            bytes_by_address[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with self.use_device(self._device):
            states, mask = self.encoder.forward_frozen(*self._load_batch([(item, 0)]), frozen_count)
            with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
                width = self.forward_tuned(states, mask, frozen_count, weights).shape[-1]
        for tensor in weights.values():
            bytes_by_address.pop(tensor.untyped_storage().data_ptr(), None)
        activation_bytes = sum(bytes_by_address.values())
        # A rough estimate: each saved float32 (4 bytes) takes about width / 4 multiplications.
        multiplication_count = activation_bytes * width // 16
        return StepCost(width, activation_bytes, multiplication_count)

    @contextmanager
    def use_device(self, device: torch.device) -> Iterator[None]:
        """Lock the encoder for this thread, and move it to `device`."""
        with _LOCK:
            if device != self._device:
                with torch.inference_mode(False):
                    self._encoder.to(device)
                self._device = device
                self._choose_attention()
            yield

    def autocast(self) -> AbstractContextManager[Any]:
        """Return a context that computes in bfloat16, if this is training on a device that supports it."""
        is_mixed = self._uses_mixed_precision
        return torch.autocast(self._device.type, torch.bfloat16 if is_mixed else None, enabled=is_mixed)

    @property
    def _uses_mixed_precision(self) -> bool:
        template = _training_template.get()
        if template is None or template.dtype != torch.float32:
            return False
        return torch.cuda.is_bf16_supported(including_emulation=False) if template.is_cuda else has_bfloat16()

    def _get_tensors(self) -> dict[str, Tensor]:
        return dict([*self._tuned_forward.named_parameters(), *self._tuned_forward.named_buffers()])

    def _map_weight_names(self) -> list[dict[str, str]]:
        """Map the saved names of each block's floating-point tensors to their names in the module.

        A saved name is made of indices, as in "block3/0", since the names in transformers may change between releases.
        """
        module_names = {tensor: name for name, tensor in self._get_tensors().items() if tensor.is_floating_point()}
        return [
            {
                f"block{block_index}/{tensor_index}": module_names[tensor]
                for tensor_index, tensor in enumerate((*block.parameters(), *block.buffers()))
                if tensor in module_names
            }
            for block_index, block in enumerate(self.encoder.blocks)
        ]

    def _choose_attention(self) -> None:
        """Use eager attention on the CPU, where fused attention's backward pass takes over half of a step."""
        for module, default in self._default_attention.items():
            module.set_attn_implementation("eager" if self._device.type == "cpu" else default)

    def _reserve_cache_bytes(self, byte_count: int) -> bool:
        """Return whether `byte_count` more bytes fit the cache. After one refusal nothing more is cached."""
        self._free_cache_bytes -= byte_count
        return self._free_cache_bytes >= 0

    def _compute_vectors(self, items: Sequence[Any], frozen_count: int, weights: Weights) -> Tensor:
        """Return (item, feature) for `items` with the trained `weights`, from all their pieces."""
        keys = self._list_piece_keys(items)
        # Autocast caches the bfloat16 copy only of a leaf that requires a gradient. It converts others at each use.
        weights = {name: tensor.detach().clone().requires_grad_() for name, tensor in weights.items()}
        piece_vectors: dict[PieceKey, Tensor] = {}
        with self.autocast():
            for batch in self._iter_batches(keys):
                states, mask = self.forward_frozen(batch, frozen_count)
                piece_vectors |= zip(batch, self.forward_tuned(states, mask, frozen_count, weights), strict=True)
        return self._average_pieces(items, keys, torch.stack([piece_vectors[key] for key in keys]))

    def _list_piece_keys(self, items: Sequence[Any]) -> list[PieceKey]:
        lengths_by_item = zip(items, self.get_piece_lengths(items), strict=True)
        return [(item, index) for item, lengths in lengths_by_item for index in range(len(lengths))]

    def _sample_piece_keys(self, items: Sequence[Any], rng: np.random.Generator) -> list[PieceKey]:
        """Draw at most `MAX_STEP_PIECES` pieces of each of `items`."""
        keys: list[PieceKey] = []
        for item, lengths in zip(items, self.get_piece_lengths(items), strict=True):
            indices = list(range(len(lengths)))
            if len(lengths) > MAX_STEP_PIECES:
                indices = rng.choice(len(lengths), MAX_STEP_PIECES, replace=False).tolist()
            keys += [(item, index) for index in indices]
        return keys

    def _iter_batches(self, keys: Sequence[PieceKey]) -> Iterator[list[PieceKey]]:
        """Group `keys` into batches of pieces whose lengths are within an eighth of each other, longest first."""
        buckets = defaultdict(list)
        for item, index in keys:
            length = self._piece_lengths[item][index]
            bucket_width = 1 << max(0, length.bit_length() - 4)
            rounded_length = math.ceil(length / bucket_width) * bucket_width  # up to four significant bits
            buckets[rounded_length].append((item, index))
        max_batch_size = MAX_BATCH_WINDOWS if self.encoder.has_windows else MAX_BATCH_IMAGES
        for length, bucket in sorted(buckets.items(), reverse=True):
            batch_size = max(1, min(MAX_BATCH_LENGTH // length, max_batch_size))
            for start in range(0, len(bucket), batch_size):
                yield bucket[start : start + batch_size]

    def _load_batch(self, keys: Sequence[PieceKey]) -> tuple[Tensor, Tensor]:
        adapt_threads()
        pieces_by_item = self.preprocess(item for item, _ in keys)
        return self._pad_pieces([pieces_by_item[item][index] for item, index in keys])

    def _pad_pieces(self, pieces: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return `pieces` as one padded batch on the current device, and its mask."""
        batch = nn.utils.rnn.pad_sequence(pieces, batch_first=True)
        mask = torch.arange(batch.shape[1]) < torch.tensor([len(piece) for piece in pieces])[:, None]
        return batch.to(self._device), mask.to(self._device)

    def _average_pieces(self, items: Sequence[Any], keys: Sequence[PieceKey], vectors: Tensor) -> Tensor:
        """Average the `vectors` of the pieces `keys` for each of `items`, weighted by their lengths."""
        if len(keys) == len(items):  # each item has one piece
            return vectors
        index_by_item = {item: index for index, item in enumerate(items)}
        item_indices = torch.tensor([index_by_item[item] for item, _ in keys], device=vectors.device)
        lengths = torch.tensor([[self._piece_lengths[item][index]] for item, index in keys]).to(vectors)
        sums = vectors.new_zeros(len(items), vectors.shape[1]).index_add(0, item_indices, vectors * lengths)
        return sums / lengths.new_zeros(len(items), 1).index_add(0, item_indices, lengths)


def _compute_checksums(weights: Iterable[Tensor]) -> tuple[int, ...]:
    """Return the sum of each tensor's bit patterns, computed on its own device."""
    sums = [tensor.detach().reshape(-1).view(torch.int32).sum(dtype=torch.int32) for tensor in weights]
    return tuple(torch.stack(sums).tolist()) if sums else ()
