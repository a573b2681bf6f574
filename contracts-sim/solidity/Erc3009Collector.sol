// SPDX-License-Identifier: MIT OR Apache-2.0
pragma solidity 0.8.39;

import {IERC20} from "@openzeppelin/contracts/token/ERC20/IERC20.sol";
import {SafeERC20} from "@openzeppelin/contracts/token/ERC20/utils/SafeERC20.sol";

import {IDepositCollector} from "./IDepositCollector.sol";
import {IReceiveWithAuthorization} from "./IReceiveWithAuthorization.sol";

/// @title Funds a channel from a signed EIP-3009 authorization, so that the payer needs no ETH
contract Erc3009Collector is IDepositCollector {
    address private constant ESCROW = 0x4020074e9dF2ce1deE5A9C1b5c3f541D02a10003;

    error OnlyX402BatchSettlement();

    /// @inheritdoc IDepositCollector
    /// @dev `collectorData` is `abi.encode(validAfter, validBefore, salt, signature)`.
    function collect(address payer, address token, uint256 amount, bytes32 channelId, bytes calldata collectorData)
        external
    {
        // Any other caller would spend the authorization without crediting the channel.
        require(msg.sender == ESCROW, OnlyX402BatchSettlement());
        (uint256 validAfter, uint256 validBefore, bytes32 salt, bytes memory signature) =
            abi.decode(collectorData, (uint256, uint256, bytes32, bytes));

        // The signed nonce commits to the channel, so a relayer cannot steer the money to another.
        bytes32 nonce = keccak256(abi.encode(channelId, salt));
        IReceiveWithAuthorization(token).receiveWithAuthorization(
            payer, address(this), amount, validAfter, validBefore, nonce, signature
        );
        SafeERC20.safeTransfer(IERC20(token), ESCROW, amount);
    }
}
