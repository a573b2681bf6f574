# shellcheck shell=bash
# Gives a session a cgroup tree of its own. Podman has no setting for a cgroup parent, so the
# session sees its cgroup as the root, and whatever an engine makes lands under it.

has_only_cgroup2() {
  [ -e /sys/fs/cgroup/cgroup.controllers ]
}

# cgroup_folders NAME: prints where the session's cgroup goes in each hierarchy.
cgroup_folders() {
  local controllers own mount
  if has_only_cgroup2; then
    # Version 2 hands no controllers down from a cgroup that has processes, as the caller's does.
    echo "/sys/fs/cgroup/$1"
    return
  fi
  # Under the caller's cgroups, so that the caller's limits still hold.
  while IFS=: read -r _ controllers own; do
    controllers=${controllers#name=}
    mount=/sys/fs/cgroup/${controllers:-unified}
    [ ! -d "$mount" ] || echo "$mount${own%/}/$1"
  done </proc/self/cgroup
}

# enter_new_cgroups FOLDER…
enter_new_cgroups() {
  local folder setting
  for folder; do
    mkdir "$folder"
    # A new version 1 cpuset has no processors and no memory.
    if [ -e "$folder/cpuset.cpu_exclusive" ]; then
      for setting in cpuset.cpus cpuset.mems; do
        cat "$folder/../$setting" >"$folder/$setting"
      done
    fi
    echo "$BASHPID" >"$folder/cgroup.procs"
  done
}

# Mounts /sys again, so that it shows the session's cgroups and network interfaces.
remount_sys() {
  local mounts target type options
  mounts=$(findmnt --raw --noheadings --types cgroup,cgroup2 --output TARGET,FSTYPE,FS-OPTIONS)
  umount --recursive --lazy /sys
  mount -t sysfs sysfs /sys
  [[ $mounts == "/sys/fs/cgroup cgroup2"* ]] || mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
  while read -r target type options; do
    mount --mkdir -t "$type" -o "$options" "$type" "$target"
  done <<<"$mounts"
  # Empties the root, so that it can hand its controllers down.
  if has_only_cgroup2; then
    mkdir /sys/fs/cgroup/session
    echo $$ >/sys/fs/cgroup/session/cgroup.procs
  fi
}

# remove_cgroups FOLDER…: waits for the killed processes to leave them.
remove_cgroups() {
  local folder
  for folder; do
    for _ in {1..200}; do
      [ -d "$folder" ] || continue 2
      find "$folder" -depth -type d -delete 2>/dev/null || sleep 0.05
    done
    echo "with-engine: could not remove $folder" >&2
  done
}
