"""Which pages of one replica's cache are in use, and which hold the start of a known prompt."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict

from dtorch_models._generation.attention import PAGE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def page_keys(ids: list[int]) -> list[bytes]:
    """For each full page of a text, a digest of all its tokens up to that page's end."""
    digest, keys = hashlib.sha256(), []
    for end in range(PAGE, len(ids) + 1, PAGE):
        digest.update(array("q", ids[end - PAGE : end]))
        keys.append(digest.digest())
    return keys


class Pages:
    """Pages 1 to `count`. Page 0 takes the writes of padding. A free page can be found until it is reused."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.free: OrderedDict[int, None] = OrderedDict.fromkeys(range(1, count + 1))  # taken from the front
        self._users = [0] * (count + 1)
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    def find(self, keys: list[bytes]) -> list[int]:
        """The pages that hold the longest known start of a text."""
        found = []
        for key in keys:
            if key not in self._by_key:
                break
            found.append(self._by_key[key])
        return found

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            self.free.pop(page, None)
            self._users[page] += 1

    def take(self) -> int:
        page = next(iter(self.free))
        if page in self._key_of:
            del self._by_key[self._key_of.pop(page)]
        self.hold([page])
        return page

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._by_key:
            self._by_key[key], self._key_of[page] = page, key

    def release(self, pages: list[int]) -> None:
        """Known pages are reused last, and those of one text from its end."""
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                self.free[page] = None
                self.free.move_to_end(page, last=page in self._key_of)
