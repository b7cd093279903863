"""Where the video, the text and the audio are in a diffusion transformer's sequence: the rule that all hosts share.

A host reads a run's inputs. `grids.py` turns a latent or position ids into parts, `joins.py` finds on which side the
model puts its text, and `parts.py` lays the parts over an attention call.
"""
