;; Prints a line on stdout and a line on stderr.
(module
  (import "wasi_snapshot_preview1" "fd_write" (func $fd_write (param i32 i32 i32 i32) (result i32)))
  (memory (export "memory") 1)
  (data (i32.const 0) "\08\00\00\00\06\00\00\00" "hello\n") ;; an iovec, then its text
  (data (i32.const 16) "\18\00\00\00\0a\00\00\00" "to stderr\n") ;; an iovec, then its text
  (func (export "_start")
    (drop (call $fd_write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 64)))
    (drop (call $fd_write (i32.const 2) (i32.const 16) (i32.const 1) (i32.const 64)))))
