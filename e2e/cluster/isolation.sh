# shellcheck shell=bash
# The namespaces and cgroups that keep the cluster apart from the machine. Sourced by cluster.sh.

# Print "MOUNTPOINT TYPE OPTIONS" for each mounted cgroup hierarchy.
cgroup_mounts() { findmnt -rn -t cgroup,cgroup2 -o TARGET,FSTYPE,FS-OPTIONS; }

# Print the directory of this process's own cgroup in each hierarchy.
own_cgroups() {
  local target type options controllers path
  while read -r target type options; do
    while IFS=: read -r _ controllers path; do
      if [[ $type == cgroup2 && -z $controllers ||
        $type == cgroup && -n $controllers && ,$options, == *,$controllers,* ]]; then
        echo "$target${path%/}"
      fi
    done </proc/self/cgroup
  done < <(cgroup_mounts)
}

# sandbox CGROUP FUNCTION ARG...: replace this process by FUNCTION, run in new
# namespaces and in a new child of the current cgroup, whose limits so still
# apply. The cgroup namespace makes that child the root of all it can see.
sandbox() {
  local name=$1 parent
  shift
  for parent in $(own_cgroups); do
    mkdir -p "$parent/$name"
    if [[ -f $parent/cpuset.cpus ]]; then # a new cpuset starts out empty
      cat "$parent/cpuset.cpus" >"$parent/$name/cpuset.cpus"
      cat "$parent/cpuset.mems" >"$parent/$name/cpuset.mems"
    fi
    echo "$BASHPID" >"$parent/$name/cgroup.procs"
  done
  exec unshare --net --mount --pid --cgroup --uts --ipc --fork --kill-child \
    "$BASH" "$SELF" __inside "$@"
}

# Mount a /proc and a /sys that describe the new namespaces and through which
# no machine-wide setting can be changed.
mount_kernel_filesystems() {
  local hierarchies target type options
  hierarchies=$(cgroup_mounts)

  mount -t proc proc /proc
  mount --bind /proc/sys /proc/sys
  mount --bind /proc/sys/net /proc/sys/net # per namespace, so left writable
  mount -o remount,bind,ro /proc/sys

  umount --recursive /sys
  mount -t sysfs -o ro sysfs /sys
  mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
  while read -r target type options; do
    mkdir -p "$target"
    mount -t "$type" -o "$options" "$type" "$target"
  done <<<"$hierarchies"
}

# The kubelet sets these machine-wide sysctls unless they already hold the
# values it wants. Show it ordinary files that do.
mask_kubelet_sysctls() {
  local setting file
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 \
    kernel/panic_on_oops=1 kernel/keys/root_maxkeys=1000000 \
    kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
  done
}
