// SPDX-License-Identifier: MIT OR Apache-2.0
pragma solidity 0.8.39;

import {MessageHashUtils} from "@openzeppelin/contracts/utils/cryptography/MessageHashUtils.sol";

/// @title The calling contract's EIP-712 domain
/// @dev OpenZeppelin's `EIP712` keeps its domain in immutables, and genesis runs no constructor to
/// fill them. This computes the domain on each use instead.
library SigningDomain {
    bytes32 private constant TYPEHASH =
        keccak256("EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)");

    function separator(string memory name, string memory version) internal view returns (bytes32) {
        return keccak256(
            abi.encode(TYPEHASH, keccak256(bytes(name)), keccak256(bytes(version)), block.chainid, address(this))
        );
    }

    function digest(string memory name, string memory version, bytes32 structHash) internal view returns (bytes32) {
        return MessageHashUtils.toTypedDataHash(separator(name, version), structHash);
    }
}
