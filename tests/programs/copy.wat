;; Copies in.txt to out.txt; exits 1 if in.txt cannot be opened, traps on other errors.
(module
  (import "wasi_snapshot_preview1" "path_open"
    (func $path_open (param i32 i32 i32 i32 i32 i64 i64 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_read" (func $fd_read (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $fd_write (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "proc_exit" (func $proc_exit (param i32)))
  (memory (export "memory") 2)
  ;; 0: an iovec. 8: the count of bytes read or written. 12: in.txt's fd. 16: out.txt's fd.
  (data (i32.const 32) "in.txt")
  (data (i32.const 48) "out.txt")
  (func (export "_start")
    ;; Rights 2: read.
    (if (call $path_open (i32.const 3) (i32.const 0) (i32.const 32) (i32.const 6)
          (i32.const 0) (i64.const 2) (i64.const 0) (i32.const 0) (i32.const 12))
      (then (call $proc_exit (i32.const 1))))
    ;; Flags 9: create and truncate. Rights 64: write.
    (if (call $path_open (i32.const 3) (i32.const 0) (i32.const 48) (i32.const 7)
          (i32.const 9) (i64.const 64) (i64.const 0) (i32.const 0) (i32.const 16))
      (then unreachable))
    (loop $read
      (i64.store (i32.const 0) (i64.const 0x00010000_00010000)) ;; all of the second page
      (if (call $fd_read (i32.load (i32.const 12)) (i32.const 0) (i32.const 1) (i32.const 8))
        (then unreachable))
      (if (i32.eqz (i32.load (i32.const 8))) (then return))
      (i32.store (i32.const 4) (i32.load (i32.const 8)))
      (loop $write
        (if (call $fd_write (i32.load (i32.const 16)) (i32.const 0) (i32.const 1) (i32.const 8))
          (then unreachable))
        ;; A write may be short: move the iovec past what it took.
        (i32.store (i32.const 0) (i32.add (i32.load (i32.const 0)) (i32.load (i32.const 8))))
        (i32.store (i32.const 4) (i32.sub (i32.load (i32.const 4)) (i32.load (i32.const 8))))
        (br_if $write (i32.load (i32.const 4))))
      (br $read))))
