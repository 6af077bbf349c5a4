"""The bytes behind the books: device memory, and the pool of pages that it is cut into."""
