"""`gpufence doctor`: is the installation sound?"""
