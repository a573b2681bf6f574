;; A valid module that has no `_start` to run.
(module
  (memory (export "memory") 1))
