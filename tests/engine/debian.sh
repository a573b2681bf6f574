# shellcheck shell=bash
# Gets Debian packages. The caller sets apt_state, a scratch folder.

# install_missing PACKAGE…: installs on the machine itself, so name nothing that starts a service.
install_missing() {
  local package missing=()
  for package; do
    [ "$(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
      missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  apt-get -qq update
  DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${missing[@]}"
}

# Prints the address from which this machine gets Debian 12.
debian_mirror() {
  # shellcheck disable=SC2016 # These are apt's placeholders.
  apt-get indextargets --no-release-info --format '$(RELEASE) $(COMPONENT) $(REPO_URI)' |
    awk '$1 == "bookworm" && $2 == "main" && !found { found = 1; print $3 } END { exit !found }'
}

# unpack SUITE FOLDER PACKAGE…: only the files, without dependencies or maintainer scripts. apt
# checks the signatures, with lists of its own so that the machine never sees another suite.
unpack() {
  local suite=$1 folder=$2 state=${apt_state:?}/$1 mirror downloads archive
  shift 2
  local apt=(
    apt-get -qq -o "Dir::Etc::SourceList=$state/sources.list" -o "Dir::Etc::SourceParts=$state/none"
    -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state/cache" -o Dir::State::Status=/dev/null
    -o Acquire::Languages=none -o Acquire::Retries=3 -o APT::Sandbox::User=root
    -o Acquire::IndexTargets::deb::DEP-11::DefaultEnabled=false
  )
  if [ ! -d "$state" ]; then
    if ! mirror=$(debian_mirror); then
      echo "apt has no source for Debian 12 (bookworm) on this machine." >&2
      return 1
    fi
    mkdir -p "$state"/{none,lists/partial,cache}
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" \
      >"$state/sources.list"
    # The machine's hooks would refresh its own caches from these lists.
    printf '#clear APT::Update::%s;\n' Post-Invoke Post-Invoke-Success >"$state/apt.conf"
    "${apt[@]}" --config-file "$state/apt.conf" --error-on=any update
  fi
  downloads=$(mktemp -d -p "$state")
  (cd "$downloads" && "${apt[@]}" download "$@")
  mkdir -p "$folder"
  for archive in "$downloads"/*.deb; do
    dpkg-deb --extract "$archive" "$folder"
  done
}
