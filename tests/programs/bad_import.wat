;; Imports a function that no host provides.
(module
  (import "env" "missing" (func))
  (memory (export "memory") 1)
  (func (export "_start")))
