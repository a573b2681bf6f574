// SPDX-License-Identifier: MIT OR Apache-2.0
pragma solidity 0.8.39;

/// @title A way of moving a payer's tokens into the escrow
interface IDepositCollector {
    /// @notice Delivers exactly `amount` of `token` to the escrow, or reverts.
    /// @param collectorData The payer's consent, in whatever form this collector takes it.
    function collect(address payer, address token, uint256 amount, bytes32 channelId, bytes calldata collectorData)
        external;
}
