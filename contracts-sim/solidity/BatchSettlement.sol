// SPDX-License-Identifier: MIT OR Apache-2.0
pragma solidity 0.8.39;

import {IERC20} from "@openzeppelin/contracts/token/ERC20/IERC20.sol";
import {SafeERC20} from "@openzeppelin/contracts/token/ERC20/utils/SafeERC20.sol";
import {Multicall} from "@openzeppelin/contracts/utils/Multicall.sol";
import {ReentrancyGuard} from "@openzeppelin/contracts/utils/ReentrancyGuard.sol";
import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";
import {SignatureChecker} from "@openzeppelin/contracts/utils/cryptography/SignatureChecker.sol";

import {IDepositCollector} from "./IDepositCollector.sol";
import {SigningDomain} from "./SigningDomain.sol";

/// @title The devnet's stand-in for the x402 `batch-settlement` escrow
/// @notice A payer funds a one-way channel and signs cumulative vouchers off the chain. `claim` books
/// a voucher, `settle` pays the receiver, and `refund` or a delayed withdrawal pays the payer.
/// @dev Written from the escrow's published ABI and a recording of its behaviour, which also fixes
/// the names of errors and the order of logs. It is for tests and has had no audit.
/// `ReentrancyGuard` works without its constructor: it reads an unset slot as "not entered".
contract BatchSettlement is Multicall, ReentrancyGuard {
    using SafeERC20 for IERC20;

    /// @notice A channel's terms. Only their digest is stored, so every call repeats them.
    struct ChannelConfig {
        address payer;
        /// The key that signs vouchers, or zero if the payer signs them.
        address payerAuthorizer;
        address receiver;
        /// Claims and refunds for the receiver, whose own key can then stay cold.
        address receiverAuthorizer;
        address token;
        /// Seconds that the receiver has to claim once the payer starts a withdrawal.
        uint40 withdrawDelay;
        bytes32 salt;
    }

    struct Voucher {
        ChannelConfig channel;
        uint128 maxClaimableAmount;
    }

    struct VoucherClaim {
        Voucher voucher;
        bytes signature;
        /// The channel's new cumulative total, which may be less than the voucher allows.
        uint128 totalClaimed;
    }

    /// @dev `balance` is deposits less refunds and withdrawals. Claims do not lower it, so it stays
    /// comparable with cumulative vouchers and is never below `totalClaimed`.
    struct Channel {
        uint128 balance;
        uint128 totalClaimed;
    }

    /// @dev All zero when none is pending.
    struct Withdrawal {
        uint128 amount;
        uint40 initiatedAt;
    }

    /// @dev Summed over a receiver's channels, so that one transfer settles them all.
    struct Earnings {
        uint128 totalClaimed;
        uint128 totalSettled;
    }

    uint40 private constant MIN_WITHDRAW_DELAY = 15 minutes;
    uint40 private constant MAX_WITHDRAW_DELAY = 30 days;

    bytes32 private constant CONFIG_TYPEHASH = keccak256(
        "ChannelConfig(address payer,address payerAuthorizer,address receiver,address receiverAuthorizer,address token,uint40 withdrawDelay,bytes32 salt)"
    );
    bytes32 private constant VOUCHER_TYPEHASH = keccak256("Voucher(bytes32 channelId,uint128 maxClaimableAmount)");
    bytes32 private constant REFUND_TYPEHASH = keccak256("Refund(bytes32 channelId,uint256 nonce,uint128 amount)");
    bytes32 private constant ENTRY_TYPEHASH =
        keccak256("ClaimEntry(bytes32 channelId,uint128 maxClaimableAmount,uint128 totalClaimed)");
    bytes32 private constant BATCH_TYPEHASH = keccak256(
        "ClaimBatch(ClaimEntry[] claims)ClaimEntry(bytes32 channelId,uint128 maxClaimableAmount,uint128 totalClaimed)"
    );

    mapping(bytes32 channelId => Channel) public channels;
    mapping(bytes32 channelId => Withdrawal) public pendingWithdrawals;
    mapping(bytes32 channelId => uint256) public refundNonce;
    mapping(address receiver => mapping(address token => Earnings)) public receivers;

    event ChannelCreated(bytes32 indexed channelId, ChannelConfig config);
    event ChannelClosed(bytes32 indexed channelId, ChannelConfig config);
    event Deposited(bytes32 indexed channelId, address indexed sender, uint128 amount, uint128 newBalance);
    event Claimed(bytes32 indexed channelId, address indexed sender, uint128 amount, uint128 newTotalClaimed);
    event Settled(address indexed receiver, address indexed token, address indexed sender, uint128 amount);
    event Refunded(bytes32 indexed channelId, address indexed sender, uint128 amount);
    event WithdrawInitiated(bytes32 indexed channelId, uint128 amount, uint40 finalizeAfter);
    event WithdrawFinalized(bytes32 indexed channelId, address indexed sender, uint128 amount);

    error ClaimExceedsBalance();
    error ClaimExceedsCeiling();
    error DepositNotReceived();
    error EmptyBatch();
    error InvalidChannel();
    error InvalidCollector();
    error InvalidRefundNonce();
    error InvalidSignature();
    error NotAuthorizedToClaim();
    error NotAuthorizedToFinalizeWithdraw();
    error NotAuthorizedToRefund();
    error NotReceiverAuthorizer();
    error NothingToWithdraw();
    error WithdrawAmountExceedsAvailable();
    error WithdrawDelayNotElapsed();
    error WithdrawDelayOutOfRange();
    error WithdrawalAlreadyPending();
    error WithdrawalNotPending();
    error ZeroDeposit();
    error ZeroRefund();

    /// @notice Opens or tops up a channel. Anyone may send it: the payer's consent is in `collectorData`.
    function deposit(ChannelConfig calldata config, uint128 amount, address collector, bytes calldata collectorData)
        external
        nonReentrant
    {
        require(
            config.payer != address(0) && config.receiver != address(0) && config.receiverAuthorizer != address(0)
                && config.token != address(0),
            InvalidChannel()
        );
        require(
            config.withdrawDelay >= MIN_WITHDRAW_DELAY && config.withdrawDelay <= MAX_WITHDRAW_DELAY,
            WithdrawDelayOutOfRange()
        );
        require(amount != 0, ZeroDeposit());
        require(collector != address(0), InvalidCollector());

        // The caller picks the collector, so only the token's own count shows that the money came.
        bytes32 channelId = getChannelId(config);
        uint256 expected = IERC20(config.token).balanceOf(address(this)) + amount;
        IDepositCollector(collector).collect(config.payer, config.token, amount, channelId, collectorData);
        require(IERC20(config.token).balanceOf(address(this)) == expected, DepositNotReceived());

        Channel storage channel = channels[channelId];
        if (channel.balance == 0) emit ChannelCreated(channelId, config);
        channel.balance += amount;
        emit Deposited(channelId, msg.sender, amount, channel.balance);
    }

    /// @notice Books vouchers, all or none. It moves no tokens, so a paused token or a blacklisted
    /// payer cannot stop it.
    function claim(VoucherClaim[] calldata voucherClaims) external nonReentrant {
        require(voucherClaims.length != 0, EmptyBatch());
        for (uint256 i; i < voucherClaims.length; ++i) {
            require(_sentByReceiverSide(voucherClaims[i].voucher.channel), NotAuthorizedToClaim());
            _claim(voucherClaims[i]);
        }
    }

    /// @notice `claim`, relayed by anyone. One signature covers the batch, so all its channels must
    /// share one `receiverAuthorizer`.
    function claimWithSignature(VoucherClaim[] calldata voucherClaims, bytes calldata authorizerSignature)
        external
        nonReentrant
    {
        require(voucherClaims.length != 0, EmptyBatch());
        address authorizer = voucherClaims[0].voucher.channel.receiverAuthorizer;
        _requireSignature(authorizer, getClaimBatchDigest(voucherClaims), authorizerSignature);
        for (uint256 i; i < voucherClaims.length; ++i) {
            require(voucherClaims[i].voucher.channel.receiverAuthorizer == authorizer, NotReceiverAuthorizer());
            _claim(voucherClaims[i]);
        }
    }

    /// @notice Pays a receiver what its channels have claimed. Anyone may send it, as the money has
    /// only one place to go.
    function settle(address receiver, address token) external nonReentrant {
        Earnings storage earnings = receivers[receiver][token];
        uint128 due = earnings.totalClaimed - earnings.totalSettled;
        if (due == 0) return;
        earnings.totalSettled = earnings.totalClaimed;
        IERC20(token).safeTransfer(receiver, due);
        emit Settled(receiver, token, msg.sender, due);
    }

    /// @notice Returns up to `amount` of the unclaimed balance at once. Claim first: a voucher that
    /// is not booked reserves nothing.
    function refund(ChannelConfig calldata config, uint128 amount) external nonReentrant {
        require(_sentByReceiverSide(config), NotAuthorizedToRefund());
        _refund(config, getChannelId(config), amount);
    }

    /// @notice `refund`, relayed by anyone.
    function refundWithSignature(
        ChannelConfig calldata config,
        uint128 amount,
        uint256 nonce,
        bytes calldata receiverAuthorizerSignature
    ) external nonReentrant {
        bytes32 channelId = getChannelId(config);
        require(nonce == refundNonce[channelId], InvalidRefundNonce());
        bytes32 digest = getRefundDigest(channelId, nonce, amount);
        _requireSignature(config.receiverAuthorizer, digest, receiverAuthorizerSignature);
        _refund(config, channelId, amount);
    }

    /// @notice Starts the payer's way out of a channel whose receiver does not answer.
    function initiateWithdraw(ChannelConfig calldata config, uint128 amount) external nonReentrant {
        require(_sentByPayerSide(config), InvalidChannel());
        bytes32 channelId = getChannelId(config);
        require(pendingWithdrawals[channelId].amount == 0, WithdrawalAlreadyPending());
        require(amount != 0, NothingToWithdraw());
        require(amount <= _unclaimed(channelId), WithdrawAmountExceedsAvailable());

        uint40 initiatedAt = uint40(block.timestamp);
        pendingWithdrawals[channelId] = Withdrawal(amount, initiatedAt);
        emit WithdrawInitiated(channelId, amount, initiatedAt + config.withdrawDelay);
    }

    /// @notice Pays a withdrawal after its delay. Claims made in the meantime come first.
    function finalizeWithdraw(ChannelConfig calldata config) external nonReentrant {
        require(_sentByPayerSide(config), NotAuthorizedToFinalizeWithdraw());
        bytes32 channelId = getChannelId(config);
        Withdrawal memory withdrawal = pendingWithdrawals[channelId];
        require(withdrawal.amount != 0, WithdrawalNotPending());
        require(block.timestamp >= withdrawal.initiatedAt + config.withdrawDelay, WithdrawDelayNotElapsed());

        delete pendingWithdrawals[channelId];
        uint128 paid = _min(withdrawal.amount, _unclaimed(channelId));
        emit WithdrawFinalized(channelId, msg.sender, paid);
        if (paid != 0) _payBack(config, channelId, paid);
    }

    /// @notice The full EIP-712 digest, so that an id means nothing on another chain or escrow.
    function getChannelId(ChannelConfig calldata config) public view returns (bytes32) {
        return _digest(abi.encode(CONFIG_TYPEHASH, config));
    }

    function getVoucherDigest(bytes32 channelId, uint128 maxClaimableAmount) public view returns (bytes32) {
        return _digest(abi.encode(VOUCHER_TYPEHASH, channelId, maxClaimableAmount));
    }

    function getRefundDigest(bytes32 channelId, uint256 nonce, uint128 amount) public view returns (bytes32) {
        return _digest(abi.encode(REFUND_TYPEHASH, channelId, nonce, amount));
    }

    function getClaimBatchDigest(VoucherClaim[] calldata voucherClaims) public view returns (bytes32) {
        bytes32[] memory entryHashes = new bytes32[](voucherClaims.length);
        for (uint256 i; i < voucherClaims.length; ++i) {
            VoucherClaim calldata entry = voucherClaims[i];
            bytes32 channelId = getChannelId(entry.voucher.channel);
            entryHashes[i] =
                keccak256(abi.encode(ENTRY_TYPEHASH, channelId, entry.voucher.maxClaimableAmount, entry.totalClaimed));
        }
        return _digest(abi.encode(BATCH_TYPEHASH, keccak256(abi.encodePacked(entryHashes))));
    }

    function _claim(VoucherClaim calldata entry) private {
        ChannelConfig calldata config = entry.voucher.channel;
        bytes32 channelId = getChannelId(config);
        Channel storage channel = channels[channelId];

        // A stale entry is skipped unchecked, so that a retry does not fail the rest of its batch.
        if (entry.totalClaimed <= channel.totalClaimed) return;
        require(entry.totalClaimed <= entry.voucher.maxClaimableAmount, ClaimExceedsCeiling());
        require(entry.totalClaimed <= channel.balance, ClaimExceedsBalance());

        bytes32 digest = getVoucherDigest(channelId, entry.voucher.maxClaimableAmount);
        if (config.payerAuthorizer == address(0)) {
            _requireSignature(config.payer, digest, entry.signature);
        } else {
            // A plain key, never ERC-1271: a contract could take its word back after it was served.
            require(ECDSA.recoverCalldata(digest, entry.signature) == config.payerAuthorizer, InvalidSignature());
        }

        uint128 added = entry.totalClaimed - channel.totalClaimed;
        channel.totalClaimed = entry.totalClaimed;
        receivers[config.receiver][config.token].totalClaimed += added;
        emit Claimed(channelId, msg.sender, added, entry.totalClaimed);
    }

    function _refund(ChannelConfig calldata config, bytes32 channelId, uint128 amount) private {
        require(amount != 0, ZeroRefund());

        // Spent even when nothing is left to pay, or the signature could drain a later deposit.
        ++refundNonce[channelId];
        uint128 paid = _min(amount, _unclaimed(channelId));
        if (paid == 0) return;

        // The refund counts towards what the payer has asked to withdraw.
        Withdrawal storage withdrawal = pendingWithdrawals[channelId];
        if (withdrawal.amount > paid) withdrawal.amount -= paid;
        else delete pendingWithdrawals[channelId];

        emit Refunded(channelId, msg.sender, paid);
        _payBack(config, channelId, paid);
    }

    /// @dev A channel that was ever claimed from keeps a balance, and so never closes.
    function _payBack(ChannelConfig calldata config, bytes32 channelId, uint128 amount) private {
        Channel storage channel = channels[channelId];
        channel.balance -= amount;
        if (channel.balance == 0) emit ChannelClosed(channelId, config);
        IERC20(config.token).safeTransfer(config.payer, amount);
    }

    function _unclaimed(bytes32 channelId) private view returns (uint128) {
        Channel storage channel = channels[channelId];
        return channel.balance - channel.totalClaimed;
    }

    function _sentByPayerSide(ChannelConfig calldata config) private view returns (bool) {
        return msg.sender == config.payer || msg.sender == config.payerAuthorizer;
    }

    function _sentByReceiverSide(ChannelConfig calldata config) private view returns (bool) {
        return msg.sender == config.receiver || msg.sender == config.receiverAuthorizer;
    }

    function _requireSignature(address signer, bytes32 digest, bytes calldata signature) private view {
        require(SignatureChecker.isValidSignatureNowCalldata(signer, digest, signature), InvalidSignature());
    }

    function _digest(bytes memory encodedStruct) private view returns (bytes32) {
        return SigningDomain.digest("x402 Batch Settlement", "1", keccak256(encodedStruct));
    }

    function _min(uint128 a, uint128 b) private pure returns (uint128) {
        return a < b ? a : b;
    }
}
