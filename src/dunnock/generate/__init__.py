"""Text from small language models. It needs the extra `dunnock[generate]`. The names in `__all__` are public."""

from dunnock.generate.language_model import LanguageModel
from dunnock.generate.loading import load, load_trainable, read_chats
from dunnock.generate.streaming import Stream

__all__ = ["LanguageModel", "Stream", "load", "load_trainable", "read_chats"]
