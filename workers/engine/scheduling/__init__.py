"""The scheduler and the prefix cache. Begin with scheduler.py. Nothing here imports torch.

To *feed* a token is to run the backbone on it, to *score* it is to compute its logprob, and to
*draw* one is to sample it. A *row* is a running sequence's place in the `SequenceTable`; a *head
row* is one position that is projected onto the vocabulary.
"""
