;; Prints "spinning", then waits for a kernel that never ends. Exits 1 if the kernel cannot be
;; loaded, 2 if it cannot be launched, and 3 if the wait returns.
(module
  (import "gpumart_cuda" "load" (func $load (param i32 i32 i32 i32 i32 i32) (result i32)))
  (import "gpumart_cuda" "launch" (func $launch (param i32 i32 i32 i32) (result i32)))
  (import "gpumart_cuda" "wait" (func $wait (param i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $fd_write (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "proc_exit" (func $proc_exit (param i32)))
  (memory (export "memory") 1)
  ;; 64: the count of bytes written. 68: the kernel's handle.
  (data (i32.const 0) "\08\00\00\00\09\00\00\00" "spinning\n") ;; an iovec, then its text
  (data (i32.const 32) ;; a shape: one block of one thread
    "\01\00\00\00" "\01\00\00\00" "\01\00\00\00"
    "\01\00\00\00" "\01\00\00\00" "\01\00\00\00" "\00\00\00\00")
  (data (i32.const 128) "spin")
  (data (i32.const 256) ;; 89 bytes
    ".version 6.0\n"
    ".target sm_70\n"
    ".address_size 64\n"
    ".visible .entry spin() { again: bra again; }\n")

  (func (export "_start")
    (if (call $load (i32.const 0) (i32.const 256) (i32.const 89) (i32.const 128) (i32.const 4)
          (i32.const 68))
      (then (call $proc_exit (i32.const 1))))
    (drop (call $fd_write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 64)))
    (if (call $launch (i32.load (i32.const 68)) (i32.const 32) (i32.const 0) (i32.const 0))
      (then (call $proc_exit (i32.const 2))))
    (drop (call $wait (i32.const 0)))
    (call $proc_exit (i32.const 3))))
