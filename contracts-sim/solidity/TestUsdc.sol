// SPDX-License-Identifier: MIT OR Apache-2.0
pragma solidity 0.8.39;

import {ERC20} from "@openzeppelin/contracts/token/ERC20/ERC20.sol";
import {Pausable} from "@openzeppelin/contracts/utils/Pausable.sol";
import {SignatureChecker} from "@openzeppelin/contracts/utils/cryptography/SignatureChecker.sol";

import {IReceiveWithAuthorization} from "./IReceiveWithAuthorization.sol";
import {SigningDomain} from "./SigningDomain.sol";

/// @title The devnet's stand-in for USDC
/// @notice Worthless by design: anyone can derive the admin's key. It can be paused and can blacklist
/// an account, because a provider has to survive both.
/// @dev Reverts carry strings, not custom errors: x402 facilitators pick their error code by looking
/// for phrases such as "authorization is expired" in the reason.
contract TestUsdc is ERC20("", ""), Pausable, IReceiveWithAuthorization {
    /// @notice The address of the key `keccak256("gpumart devnet admin")`.
    address public constant ADMIN = 0x765fD6723ef5BE5cb794bd2DD84470BC26D401B7;

    string private constant NAME = "USDC";
    string private constant VERSION = "2";

    bytes32 private constant TRANSFER_TYPEHASH = keccak256(
        "TransferWithAuthorization(address from,address to,uint256 value,uint256 validAfter,uint256 validBefore,bytes32 nonce)"
    );
    bytes32 private constant RECEIVE_TYPEHASH = keccak256(
        "ReceiveWithAuthorization(address from,address to,uint256 value,uint256 validAfter,uint256 validBefore,bytes32 nonce)"
    );
    bytes32 private constant CANCEL_TYPEHASH = keccak256("CancelAuthorization(address authorizer,bytes32 nonce)");

    /// @dev The signed fields of a transfer, in the order of its EIP-712 type.
    struct Authorization {
        address from;
        address to;
        uint256 value;
        uint256 validAfter;
        uint256 validBefore;
        bytes32 nonce;
    }

    /// @notice True once a nonce is used or cancelled, so it does not prove that anyone was paid.
    mapping(address authorizer => mapping(bytes32 nonce => bool)) public authorizationState;
    mapping(address account => bool) public isBlacklisted;

    event AuthorizationUsed(address indexed authorizer, bytes32 indexed nonce);
    event AuthorizationCanceled(address indexed authorizer, bytes32 indexed nonce);
    event Blacklisted(address indexed account);
    event UnBlacklisted(address indexed account);

    modifier onlyAdmin() {
        require(msg.sender == ADMIN, "USDC: only the admin may do this");
        _;
    }

    function mint(address to, uint256 amount) external onlyAdmin returns (bool) {
        _mint(to, amount);
        return true;
    }

    function blacklist(address account) external onlyAdmin {
        isBlacklisted[account] = true;
        emit Blacklisted(account);
    }

    function unBlacklist(address account) external onlyAdmin {
        isBlacklisted[account] = false;
        emit UnBlacklisted(account);
    }

    function pause() external onlyAdmin {
        _pause();
    }

    function unpause() external onlyAdmin {
        _unpause();
    }

    /// @notice Anyone may send this, so the payee cannot count on being the one who does.
    function transferWithAuthorization(
        address from,
        address to,
        uint256 value,
        uint256 validAfter,
        uint256 validBefore,
        bytes32 nonce,
        bytes calldata signature
    ) external {
        _redeem(TRANSFER_TYPEHASH, Authorization(from, to, value, validAfter, validBefore, nonce), signature);
    }

    function transferWithAuthorization(
        address from,
        address to,
        uint256 value,
        uint256 validAfter,
        uint256 validBefore,
        bytes32 nonce,
        uint8 v,
        bytes32 r,
        bytes32 s
    ) external {
        _redeem(
            TRANSFER_TYPEHASH, Authorization(from, to, value, validAfter, validBefore, nonce), abi.encodePacked(r, s, v)
        );
    }

    /// @notice Only the payee may send this, so a contract can book the payment in the same call.
    function receiveWithAuthorization(
        address from,
        address to,
        uint256 value,
        uint256 validAfter,
        uint256 validBefore,
        bytes32 nonce,
        bytes calldata signature
    ) external {
        _redeemAsPayee(Authorization(from, to, value, validAfter, validBefore, nonce), signature);
    }

    function receiveWithAuthorization(
        address from,
        address to,
        uint256 value,
        uint256 validAfter,
        uint256 validBefore,
        bytes32 nonce,
        uint8 v,
        bytes32 r,
        bytes32 s
    ) external {
        _redeemAsPayee(Authorization(from, to, value, validAfter, validBefore, nonce), abi.encodePacked(r, s, v));
    }

    function cancelAuthorization(address authorizer, bytes32 nonce, bytes calldata signature) external {
        _cancel(authorizer, nonce, signature);
    }

    function cancelAuthorization(address authorizer, bytes32 nonce, uint8 v, bytes32 r, bytes32 s) external {
        _cancel(authorizer, nonce, abi.encodePacked(r, s, v));
    }

    function DOMAIN_SEPARATOR() external view returns (bytes32) {
        return SigningDomain.separator(NAME, VERSION);
    }

    function version() external pure returns (string memory) {
        return VERSION;
    }

    /// @dev `ERC20` would read the name and symbol from storage that only a constructor writes.
    function name() public pure override returns (string memory) {
        return NAME;
    }

    function symbol() public pure override returns (string memory) {
        return NAME;
    }

    function decimals() public pure override returns (uint8) {
        return 6;
    }

    function _update(address from, address to, uint256 value) internal override whenNotPaused {
        _requireNotBlacklisted(from);
        _requireNotBlacklisted(to);
        require(from == address(0) || value <= balanceOf(from), "USDC: transfer amount exceeds balance");
        super._update(from, to, value);
    }

    function _spendAllowance(address owner, address spender, uint256 value) internal override {
        _requireNotBlacklisted(spender);
        super._spendAllowance(owner, spender, value);
    }

    function _requireNotPaused() internal view override {
        require(!paused(), "USDC: the token is paused");
    }

    function _requireNotBlacklisted(address account) private view {
        require(!isBlacklisted[account], "USDC: the account is blacklisted");
    }

    function _redeemAsPayee(Authorization memory authorization, bytes memory signature) private {
        require(msg.sender == authorization.to, "USDC: only the payee may send this authorization");
        _redeem(RECEIVE_TYPEHASH, authorization, signature);
    }

    function _redeem(bytes32 typehash, Authorization memory authorization, bytes memory signature) private {
        require(block.timestamp > authorization.validAfter, "USDC: authorization is not yet valid");
        require(block.timestamp < authorization.validBefore, "USDC: authorization is expired");
        _spendNonce(authorization.from, authorization.nonce, keccak256(abi.encode(typehash, authorization)), signature);
        emit AuthorizationUsed(authorization.from, authorization.nonce);
        _transfer(authorization.from, authorization.to, authorization.value);
    }

    function _cancel(address authorizer, bytes32 nonce, bytes memory signature) private whenNotPaused {
        _spendNonce(authorizer, nonce, keccak256(abi.encode(CANCEL_TYPEHASH, authorizer, nonce)), signature);
        emit AuthorizationCanceled(authorizer, nonce);
    }

    function _spendNonce(address authorizer, bytes32 nonce, bytes32 structHash, bytes memory signature) private {
        require(!authorizationState[authorizer][nonce], "USDC: authorization is used or was cancelled");
        bytes32 digest = SigningDomain.digest(NAME, VERSION, structHash);
        require(SignatureChecker.isValidSignatureNow(authorizer, digest, signature), "USDC: invalid signature");
        authorizationState[authorizer][nonce] = true;
    }
}
