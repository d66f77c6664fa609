"""Decodes image and audio files for the encoders.

A file is read in two steps. First `image_files.check_image` or `audio_files.check_audio` validates it, and returns what
its decoding depends on. An `ImageFile` or an `AudioFile` holds that result, with a digest that identifies the decoded
content in caches. An encoder then calls `ImageFile.read` or `audio_files.read_windows`.

Terms:

- Deep image: one with more than 8 bits a sample. All those of a column are scaled to 8 bits from one range of values.
- Repairs: the corrections that a recording needs: negating an inverted channel, or recounting an MP3's length.
- Window: a segment of a recording that is short enough for a model to read at once.
- Frame: in `audio_files`, one sample of every channel. In `mp3`, a compressed packet of several hundred of those.
"""
