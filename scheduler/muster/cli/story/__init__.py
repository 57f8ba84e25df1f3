"""The demo's story. Each chapter is a module with a `CHAPTER`, which `telling` lists."""
