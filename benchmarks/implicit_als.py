"""`implicit`'s ALS as a recommender would serve it: fitted once, with each user's last items folded in."""

import numpy as np
from implicit.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

FOLDED_IN = 20


class ImplicitALS:
    title = "implicit's ALS"

    def __init__(self, src: np.ndarray, dst: np.ndarray, fitted: int) -> None:
        """With the library's default sizes, on the first `fitted` events."""
        self.src, (self.items, self.item_of) = src, np.unique(dst, return_inverse=True)
        users = np.unique(src[:fitted], return_inverse=True)[1]
        ones, shape = np.ones(fitted, np.float32), (users.max() + 1, len(self.items))
        with threadpool_limits(1):
            self.model = AlternatingLeastSquares(num_threads=1, use_gpu=False, random_state=0)
            self.model.fit(csr_matrix((ones, (users, self.item_of[:fitted])), shape), show_progress=False)

    def history(self, user: int, cut: int) -> np.ndarray:
        return self.item_of[:cut][self.src[:cut] == user]

    def top(self, histories: list[np.ndarray], count: int) -> list[np.ndarray]:
        """For each history, the best destinations that are not in it."""
        lists = []
        with threadpool_limits(1):
            for history in histories:
                last = np.unique(history[-FOLDED_IN:])
                row = csr_matrix((np.ones(len(last), np.float32), last, [0, len(last)]), (1, len(self.items)))
                best, _ = self.model.recommend(0, row, count, filter_items=history, recalculate_user=True)
                lists.append(self.items[best])
        return lists
