[[ $TOOLCELL_UPSTREAM_API =~ :([0-9]+)(.*) ]]
exec 3<>"/dev/tcp/127.0.0.1/${BASH_REMATCH[1]}"
printf 'GET %s/me HTTP/1.0\r\n\r\n' "${BASH_REMATCH[2]}" >&3
read -r -d '' -u 3 response
echo "${response#*$'\r\n\r\n'}"
