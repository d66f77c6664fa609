"""The sources of an `input`, each of which reads columns into feature blocks.

The entry point is `column_blocks.read_blocks`. It reads plain columns itself. Any other source, such as `text` or
`embed`, is a subclass of `base_source.FeatureSource`, which `source_registry` finds from the source's options.
"""
