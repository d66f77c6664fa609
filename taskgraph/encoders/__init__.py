"""Pretrained text, image and audio models, as frozen sources of features or as nets to fine-tune.

A spec uses an encoder in two ways: the source `embed(...)` is always frozen, and the net `pretrained(...)` may be
fine-tuned. `model_checkpoint.find_checkpoint` resolves a model's name to its files, `encoder_loader.load_encoder` loads
it, and an `encoder_runner.EncoderRunner` applies it. `embedding.embed_with_cache` caches frozen vectors on disk.
`base_encoder` has the interface that each modality implements.

Terms:

- Item: what an encoder reads for one row: a text, an image file or an audio file; or a unit's tuple of words.
- Piece: one preprocessed tensor of an item: an image, or a window of a long text or recording.
- Block: one of a model's repeated modules, such as a transformer layer. The top ones train, and the rest are frozen.
- Layer: the output of a block, counted from 1. Layer 0 is the input of the first block.
- Backbone: an adapter that gives one family of image or speech models a common interface.
- Checkpoint: the files of a pretrained model, in a directory or on the hub, which is Hugging Face's.
- Export: a standalone copy of a trained model, whose caller must compute the pieces.
"""
