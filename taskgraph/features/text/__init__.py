"""Tokenization, term counting and phrase matching for text sources, and the readers of their files.

`text` and `tfidf` use `term_counts.TokenizedColumn`. `lexicon` uses `lexicon_files.read_dictionary` and
`phrase_matcher.PhraseMatcher`, and `vectors` uses `vector_files.read_word_vectors`. All four use `tokenizers`.

An unspaced script, such as Chinese or Thai, puts no spaces between words. To segment its text is to split it into
words. A stem is a dictionary's pattern that ends in `*`, and matches every word with that prefix.
"""
