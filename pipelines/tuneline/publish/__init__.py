"""The report, the model card and the Hub."""

LOCAL_MODEL = 'MODEL = "."  # this folder'  # the line of a card's snippet that `push` points at the repository
