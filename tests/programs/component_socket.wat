;; A preview 2 component that asks for a TCP socket: ok if it is refused, err if it gets one.
(component
  (import "wasi:sockets/network@0.2.0" (instance $network
    (type $families (enum "ipv4" "ipv6"))
    (export "ip-address-family" (type (eq $families)))
    (type $codes (enum
      "unknown" "access-denied" "not-supported" "invalid-argument" "out-of-memory" "timeout"
      "concurrency-conflict" "not-in-progress" "would-block" "invalid-state" "new-socket-limit"
      "address-not-bindable" "address-in-use" "remote-unreachable" "connection-refused"
      "connection-reset" "connection-aborted" "datagram-too-large" "name-unresolvable"
      "temporary-resolver-failure" "permanent-resolver-failure"))
    (export "error-code" (type (eq $codes)))))
  (alias export $network "ip-address-family" (type $family))
  (alias export $network "error-code" (type $error-code))
  (import "wasi:sockets/tcp@0.2.0" (instance $tcp
    (export "tcp-socket" (type (sub resource)))))
  (alias export $tcp "tcp-socket" (type $socket))
  (import "wasi:sockets/tcp-create-socket@0.2.0" (instance $tcp-create
    (export "create-tcp-socket"
      (func (param "address-family" $family) (result (result (own $socket) (error $error-code)))))))

  ;; The memory has its own module, since lowering needs it before $main exists.
  (core module $heap (memory (export "memory") 1))
  (core instance $heap (instantiate $heap))
  (alias core export $heap "memory" (core memory $memory))
  (core func $create (canon lower (func $tcp-create "create-tcp-socket") (memory $memory)))

  (core module $main
    (import "host" "memory" (memory 1))
    (import "host" "create" (func $create (param i32 i32)))
    (func (export "run") (result i32)
      (call $create (i32.const 0) (i32.const 0)) ;; ipv4, with the result at address 0
      (i32.eqz (i32.load8_u (i32.const 0))))) ;; 0 is ok and 1 is err: return the opposite
  (core instance $main (instantiate $main
    (with "host" (instance
      (export "memory" (memory $memory))
      (export "create" (func $create))))))

  (func $run (result (result)) (canon lift (core func $main "run")))
  (instance $cli (export "run" (func $run)))
  (export "wasi:cli/run@0.2.0" (instance $cli)))
