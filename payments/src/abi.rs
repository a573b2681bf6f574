//! The contracts' addresses, calls and signed structures.

#![allow(clippy::too_many_arguments, reason = "the contracts fix their calls")]

use alloy::primitives::{Address, address};

/// x402 deploys these two at the same addresses on every chain.
pub(crate) const ESCROW: Address = address!("0x4020074e9dF2ce1deE5A9C1b5c3f541D02a10003");
pub(crate) const COLLECTOR: Address = address!("0x4020806089470a89826cB9fB1f4059150b550004");
pub(crate) const MULTICALL: Address = address!("0xcA11bde05977b3631167028862bE2a173976CA11");

alloy::sol! {
    struct ChannelConfig {
        address payer;
        address payerAuthorizer;
        address receiver;
        address receiverAuthorizer;
        address token;
        uint40 withdrawDelay;
        bytes32 salt;
    }
    struct Voucher { bytes32 channelId; uint128 maxClaimableAmount; }
    struct Refund { bytes32 channelId; uint256 nonce; uint128 amount; }
    struct ClaimEntry { bytes32 channelId; uint128 maxClaimableAmount; uint128 totalClaimed; }
    struct ClaimBatch { ClaimEntry[] claims; }
    struct ChannelVoucher { ChannelConfig channel; uint128 maxClaimableAmount; }
    struct VoucherClaim { ChannelVoucher voucher; bytes signature; uint128 totalClaimed; }
    struct ReceiveWithAuthorization {
        address from;
        address to;
        uint256 value;
        uint256 validAfter;
        uint256 validBefore;
        bytes32 nonce;
    }
    struct TransferWithAuthorization {
        address from;
        address to;
        uint256 value;
        uint256 validAfter;
        uint256 validBefore;
        bytes32 nonce;
    }

    interface Escrow {
        event ChannelCreated(bytes32 indexed id, ChannelConfig config);
        function initiateWithdraw(ChannelConfig config, uint128 amount);
        function finalizeWithdraw(ChannelConfig config);
        function deposit(ChannelConfig config, uint128 amount, address collector, bytes data);
        function claimWithSignature(VoucherClaim[] claims, bytes signature);
        function refundWithSignature(
            ChannelConfig config, uint128 amount, uint256 nonce, bytes signature
        );
        function settle(address receiver, address token);
        function multicall(bytes[] calls) returns (bytes[] results);
        function channels(bytes32 id) view returns (uint128 balance, uint128 totalClaimed);
        function pendingWithdrawals(bytes32 id) view returns (uint128 amount, uint40 initiatedAt);
        function refundNonce(bytes32 id) view returns (uint256);
    }

    interface Token {
        event Transfer(address indexed from, address indexed to, uint256 value);
        event AuthorizationUsed(address indexed owner, bytes32 indexed nonce);
        event AuthorizationCanceled(address indexed owner, bytes32 indexed nonce);
        function transfer(address to, uint256 value) returns (bool);
        function transferWithAuthorization(
            address from, address to, uint256 value, uint256 validAfter, uint256 validBefore,
            bytes32 nonce, bytes signature
        );
        function balanceOf(address owner) view returns (uint256);
        function authorizationState(address owner, bytes32 nonce) view returns (bool);
    }

    interface Multicall {
        struct Call { address target; bytes data; }
        struct Result { bool success; bytes data; }
        function tryBlockAndAggregate(bool requireSuccess, Call[] calls)
            returns (uint256 number, bytes32 hash, Result[] results);
        function getChainId() view returns (uint256);
        function getCurrentBlockTimestamp() view returns (uint256);
    }

    /// ERC-1271. A wallet accepts a signature by returning the function's selector.
    interface SmartWallet {
        function isValidSignature(bytes32 digest, bytes signature) view returns (bytes4);
    }
}
