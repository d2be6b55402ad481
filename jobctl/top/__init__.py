"""`jobctl top`, the live view.

The process that draws never opens the store or imports the registry, since either may hang, print
or exit. Reader processes do that, and send it pages of text. Only `app.py` imports Textual.
"""
