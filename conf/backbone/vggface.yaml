name: vggface
