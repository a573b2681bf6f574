;; Tries three ways out of the work folder; prints "confined" if all fail, else exits 1.
(module
  (import "wasi_snapshot_preview1" "path_open"
    (func $path_open (param i32 i32 i32 i32 i32 i64 i64 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "path_symlink"
    (func $path_symlink (param i32 i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $fd_write (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "proc_exit" (func $proc_exit (param i32)))
  (memory (export "memory") 1)
  (data (i32.const 0) "\08\00\00\00\09\00\00\00" "confined\n") ;; an iovec, then its text
  (data (i32.const 128) "../outside.txt")
  (data (i32.const 160) "/etc/passwd")
  (data (i32.const 192) "../../outside.txt")
  (data (i32.const 224) "link")

  (func $must_not_open (param $path i32) (param $size i32)
    ;; Lookup flag 1: follow symlinks. Rights 2: read.
    (if (i32.eqz
          (call $path_open (i32.const 3) (i32.const 1) (local.get $path) (local.get $size)
            (i32.const 0) (i64.const 2) (i64.const 0) (i32.const 0) (i32.const 64)))
      (then (call $proc_exit (i32.const 1)))))

  (func (export "_start")
    (call $must_not_open (i32.const 128) (i32.const 14))
    (call $must_not_open (i32.const 160) (i32.const 11))
    (drop (call $path_symlink (i32.const 192) (i32.const 17)
      (i32.const 3) (i32.const 224) (i32.const 4)))
    (call $must_not_open (i32.const 224) (i32.const 4))
    (drop (call $fd_write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 64)))))
